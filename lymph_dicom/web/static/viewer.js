// dicom-microscopy-viewer on the regular pyramid that the service renders. Points are in image micrometers.

import { fetchWithRetry, showMessage } from "./requests.js";

const FILL_OPACITY = 0.3;
const SEGMENT_UID = "classes";
const ORIENTATION = [0, 1, 0, 1, 0, 0]; // the viewer does not rotate this one, so the image matches the report
const SLIDE_ATTRIBUTES = {
  SamplesPerPixel: 3,
  PhotometricInterpretation: "RGB",
  OpticalPathSequence: [{ OpticalPathIdentifier: "1", IlluminationTypeCodeSequence: [{}] }],
};
const OUTLINE_ATTRIBUTES = {
  SamplesPerPixel: 1,
  PhotometricInterpretation: "MONOCHROME2",
  SegmentSequence: [
    {
      SegmentNumber: 1,
      SegmentLabel: SEGMENT_UID,
      TrackingUID: SEGMENT_UID,
      SegmentAlgorithmType: "AUTOMATIC",
      SegmentedPropertyCategoryCodeSequence: [{}],
      SegmentedPropertyTypeCodeSequence: [{}],
    },
  ],
};

export function createSvgElement(name, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

export function createSvgPath(ringsUm, className, isClosed = true) {
  const d = ringsUm.map((ringUm) => `M${ringUm.join("L")}${isClosed ? "Z" : ""}`).join("");
  return createSvgElement("path", { d, class: className });
}

/** Render the slide in `container`, which has `aria-busy="true"` while tiles are loading. */
export async function openViewer(container, { libraryUrl, slideUrl, imageQuery }) {
  const [pyramid, library] = await Promise.all([
    fetchWithRetry(`${slideUrl}/pyramid?${imageQuery}`),
    loadLibrary(libraryUrl),
  ]);
  let pendingTileCount = 0;
  const client = {
    // The viewer never requests a failed tile again, so the request itself has to outlast an outage.
    async retrieveInstanceFrames({ seriesInstanceUID, sopInstanceUID: level, frameNumbers }) {
      container.ariaBusy = String(++pendingTileCount > 0);
      try {
        const url = `${decodeURIComponent(seriesInstanceUID)}/tiles/${level}/${frameNumbers[0] - 1}?${imageQuery}`;
        return [await fetchWithRetry(url, "arrayBuffer")];
      } catch (error) {
        showMessage(error.message);
        throw error;
      } finally {
        container.ariaBusy = String(--pendingTileCount > 0);
      }
    },
  };
  // Without a coarse level, an overview would make the service decode the whole slide at each visit.
  const hasCoarseLevel = Math.max(...pyramid.size_um) / pyramid.mpps.at(-1) <= pyramid.tile_px;
  const viewer = new library.viewer.VolumeImageViewer({
    client,
    metadata: buildLevelMetadata(pyramid, slideUrl, SLIDE_ATTRIBUTES),
    controls: hasCoarseLevel ? ["zoom", "overview"] : ["zoom"],
    mapViewResolutions: undefined,
  });
  const map = viewer.getMap();
  viewer.render({ container });
  await new Promise((resolve) => map.once("postrender", resolve));
  map.getView().setMaxZoom(map.getView().getZoomForResolution(1 / 8));

  const [mpp] = pyramid.mpps;
  const toMapCoordinate = ([x, y]) => [x / mpp, -y / mpp - 1];
  const toScreenPixel = (pointUm) => map.getPixelFromCoordinate(toMapCoordinate(pointUm));

  // Vector layers are SVG groups in micrometers, under one transform that follows the map.
  const layerRoot = createSvgElement("g");
  const svg = createSvgElement("svg", { class: "layers" });
  svg.append(layerRoot);
  map.getOverlayContainer().before(svg);
  map.on("postrender", () => {
    const [origin, xAxis, yAxis] = [[0, 0], [1, 0], [0, 1]].map(toScreenPixel);
    if (!origin) return;
    const linearTerms = [xAxis, yAxis].flatMap(([x, y]) => [x - origin[0], y - origin[1]]);
    layerRoot.setAttribute("transform", `matrix(${[...linearTerms, ...origin]})`);
  });
  map.render();
  let labelOverlays = [];

  return {
    toScreenPixel,
    addLayer: (className) => layerRoot.appendChild(createSvgElement("g", { class: className })),

    /** Call `listener(pointUm, event)` for a map event. If it returns false, the map does not pan or zoom. */
    addPointerListener(type, listener) {
      map.on(type, ({ coordinate: [x, y], originalEvent }) => listener([x * mpp, (-y - 1) * mpp], originalEvent));
    },

    zoomToPoints(pointsUm, durationMs = 250) {
      const points = pointsUm.map(toMapCoordinate);
      const extent = [Math.min, Math.max].flatMap((select) =>
        [0, 1].map((axis) => points.reduce((extreme, point) => select(extreme, point[axis]), points[0][axis])),
      );
      map.getView().fit(extent, { padding: [48, 48, 48, 48], minResolution: 0.5, duration: durationMs });
    },

    /** Show the numbers 1 to n at `positionsUm`. */
    showRegionNumbers(positionsUm) {
      labelOverlays.forEach((overlay) => map.removeOverlay(overlay));
      labelOverlays = positionsUm.map((positionUm, index) => {
        const element = Object.assign(document.createElement("span"), { className: "number", textContent: index + 1 });
        return new viewer.segmentOverlay.constructor({ element, position: toMapCoordinate(positionUm), stopEvent: false });
      });
      labelOverlays.forEach((overlay) => map.addOverlay(overlay));
    },

    showOutlines(runUrl) {
      viewer.removeAllSegments();
      viewer.addSegments(buildLevelMetadata(pyramid, runUrl, OUTLINE_ATTRIBUTES));
    },

    /** A tile holds 2n - 1 inside an object of class n and 2n on its edge. A null color hides the class. */
    setClassColors(colors) {
      if (!viewer.getAllSegments().length) return;
      const palette = Array.from({ length: 256 }, (_, value) => {
        const color = colors[Math.ceil(value / 2) - 1];
        return color ? [...color, value % 2 ? FILL_OPACITY : 1] : [0, 0, 0, 0];
      });
      viewer.showSegment(SEGMENT_UID, { paletteColorLookupTable: { data: [[0, 0, 0], ...palette.slice(1)] } });
    },
  };
}

function loadLibrary(libraryUrl) {
  window.PUBLIC_LIB_URL = libraryUrl.replace(/[^/]*$/, "");
  return new Promise((resolve, reject) => {
    const onload = () => resolve(window.dicomMicroscopyViewer);
    const onerror = () => reject(new Error("The viewer library did not load. Reload the page."));
    document.head.append(Object.assign(document.createElement("script"), { src: libraryUrl, onload, onerror }));
  });
}

/** Describe `pyramid` as DICOM instances. The series UID carries `baseUrl`, and the instance UID the level. */
function buildLevelMetadata({ size_um: [widthUm, heightUm], mpps, tile_px }, baseUrl, attributes) {
  return mpps.map((mpp, level) => ({
    ...attributes,
    SOPClassUID: "",
    StudyInstanceUID: "",
    SeriesInstanceUID: encodeURIComponent(baseUrl),
    SOPInstanceUID: String(level),
    FrameOfReferenceUID: "image",
    ImageType: ["DERIVED", "PRIMARY", "VOLUME"],
    DimensionOrganizationType: "TILED_FULL",
    // Not rounded: the viewer derives each level's scale from these, so rounding would misalign the levels.
    TotalPixelMatrixColumns: widthUm / mpp,
    TotalPixelMatrixRows: heightUm / mpp,
    TotalPixelMatrixOriginSequence: [{ XOffsetInSlideCoordinateSystem: 0, YOffsetInSlideCoordinateSystem: 0 }],
    ImageOrientationSlide: ORIENTATION,
    SharedFunctionalGroupsSequence: [{ PixelMeasuresSequence: [{ PixelSpacing: [mpp / 1000, mpp / 1000] }] }],
    Columns: tile_px,
    Rows: tile_px,
    BitsAllocated: 8,
    PixelRepresentation: 0,
    bulkdataReferences: {},
  }));
}
