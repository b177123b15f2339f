from lymph_dicom.cli.app import main

if __name__ == "__main__":
    main()
