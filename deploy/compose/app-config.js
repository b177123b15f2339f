// OHIF reads the service's own DICOMweb. Orthanc 1.10 cuts the nuclear outlines out of the metadata that it serves.
window.config = {
  extensions: [],
  modes: [],
  showStudyList: true,
  defaultDataSourceName: "lymph-dicom",
  dataSources: [{
    namespace: "@ohif/extension-default.dataSourcesModule.dicomweb",
    sourceName: "lymph-dicom",
    configuration: {
      qidoRoot: `${location.origin}/dicomweb`,
      wadoRoot: `${location.origin}/dicomweb`,
      enableStudyLazyLoad: true,
      supportsWildcard: true,
      bulkDataURI: { enabled: true },
    },
  }],
};
