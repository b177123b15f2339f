# The service, Orthanc as its PACS, and OHIF. Every port is published on this machine's loopback alone.
# docs/operations.md says how to start it and sign in.
x-confined: &confined
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  lymph-dicom:
    <<: *confined
    build: { context: .., dockerfile: deploy/Dockerfile }
    environment:
      LYMPH_DICOM_CONFIG: /etc/lymph-dicom.toml
      TZ: ${TZ:-UTC}
    volumes:
      - data:/data
      - ./compose/lymph-dicom.toml:/etc/lymph-dicom.toml:ro
    ports: ["127.0.0.1:11112:11112"]
    networks:
      lab: { ipv4_address: 172.28.112.2 }
    stop_grace_period: 150s

  orthanc:
    <<: *confined
    build: { context: compose, target: orthanc }
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:-}
    volumes: ["orthanc:/orthanc"]
    ports: ["127.0.0.1:8042:8042"]
    networks:
      lab: { ipv4_address: 172.28.112.3 }

  ohif:
    <<: *confined
    build: { context: compose, target: ohif }
    ports: ["127.0.0.1:3000:3000", "127.0.0.1:8112:8080"]
    networks:
      lab: { ipv4_address: 172.28.112.4 }

networks:
  # Fixed addresses, because the service lets callers and its proxy in by address.
  lab:
    ipam:
      config:
        - { subnet: 172.28.112.0/24, gateway: 172.28.112.1, ip_range: 172.28.112.128/25 }

volumes:
  data:
  orthanc:
