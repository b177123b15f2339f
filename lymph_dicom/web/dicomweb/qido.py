"""QIDO-RS. The database selects the studies, and the files' headers supply the attributes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydicom.datadict import dictionary_VR

from db.models import Instance
from db.queries import studies
from lymph_dicom.errors import SlideError
from lymph_dicom.web.dependencies import AppContext, CurrentContext, CurrentUser
from lymph_dicom.web.dicomweb.media_types import DICOM_JSON, build_resource_url
from lymph_dicom.web.dicomweb.metadata import UTF8_CHARACTER_SET, Json, format_tag, read_searchable_attributes
from lymph_dicom.web.dicomweb.query import MODALITIES, QidoQuery, parse_query

LEVELS = ("studies", "series", "instances")
# The attributes that each of LEVELS adds to a match without includefield.
DEFAULT_KEYWORDS = (
    "StudyInstanceUID StudyDate StudyTime StudyID StudyDescription AccessionNumber ReferringPhysicianName "
    "PatientName PatientID PatientBirthDate PatientSex",
    "SeriesInstanceUID SeriesNumber SeriesDate SeriesTime SeriesDescription Modality",
    "SOPInstanceUID SOPClassUID InstanceNumber Rows Columns BitsAllocated NumberOfFrames ImageType",
)
STUDY_BATCH_SIZE = 250
MAX_SCANNED_STUDIES = 2000  # for a query with conditions that the database cannot test
MORE_RESULTS_HEADERS = {"Warning": "299 lymph-dicom: There are additional results that can be requested"}

router = APIRouter()


@router.get("/studies")
@router.get("/series")
@router.get("/instances")
@router.get("/studies/{study_uid}/series")
@router.get("/studies/{study_uid}/instances")
@router.get("/studies/{study_uid}/series/{series_uid}/instances")
def search_resources(request: Request, context: CurrentContext, user: CurrentUser) -> Response:
    depth = LEVELS.index(request.scope["path"].rpartition("/")[2]) + 1
    query = parse_query(request.query_params, *map(request.path_params.get, ("study_uid", "series_uid")))
    database_offset = query.offset if depth == 1 and not query.conditions else 0
    tags = query.included_tags | set(map(format_tag, " ".join(DEFAULT_KEYWORDS[:depth]).split()))

    def iterate_matches() -> Iterator[tuple[Json, list[Instance]]]:
        for study_instances in _iterate_studies(context, query, database_offset):
            for instances in _group_instances(study_instances, depth):
                with suppress(SlideError):  # the file was purged after the query
                    stored = read_searchable_attributes(context.data_root / instances[0].path)
                    computed = _compute_attributes(request, instances, depth)
                    if query.is_satisfied_by(stored | computed):
                        requested = {tag: stored[tag] for tag in stored if tag in tags or "all" in tags}
                        yield dict(sorted((requested | computed | UTF8_CHARACTER_SET).items())), instances

    start = query.offset - database_offset
    matches = list(islice(iterate_matches(), start, start + query.limit + 1))
    headers = MORE_RESULTS_HEADERS if len(matches) > query.limit else None
    del matches[query.limit :]
    slide_ids = sorted({row.slide_id for _, instances in matches for row in instances if row.slide_id})
    context.access_log.record_search(user.name, "DICOMweb", query.values_by_keyword, slide_ids)
    return JSONResponse([attributes for attributes, _ in matches], 200, headers, DICOM_JSON)


def _iterate_studies(context: AppContext, query: QidoQuery, start: int) -> Iterator[Sequence[Instance]]:
    """Yield the instances of each study that matches the database filter, from offset `start`."""
    for offset in range(start, start + MAX_SCANNED_STUDIES, STUDY_BATCH_SIZE):
        with context.database.open_read_session() as session:
            cases = studies.list_newest_cases(session, query.study_filter, offset, STUDY_BATCH_SIZE)
            study_uids = dict.fromkeys(case.study_uid for case in cases)
            instances = studies.group_instances_by_study(session, list(study_uids))
        yield from (instances[study_uid] for study_uid in study_uids if instances[study_uid])
        if len(cases) < STUDY_BATCH_SIZE:
            return
    raise HTTPException(
        400,
        f"This query would scan more than {MAX_SCANNED_STUDIES:,} studies. "
        "Add a patient, accession number, date or study UID.",
    )


def _group_instances(study_instances: Sequence[Instance], depth: int) -> list[list[Instance]]:
    """Return one group for the study (`depth` 1), for each series (2) or for each instance (3)."""
    groups: dict[tuple[str, ...], list[Instance]] = {}
    for instance in study_instances:
        groups.setdefault((instance.series_uid, instance.sop_instance_uid)[: depth - 1], []).append(instance)
    return list(groups.values())


def _compute_attributes(request: Request, instances: Sequence[Instance], depth: int) -> Json:
    """Return the attributes that describe the group `instances` and are in no file."""
    values: dict[str, Sequence[object]] = {"RetrieveURL": [build_resource_url(request, instances[0], depth)]}
    if depth == 1:
        sop_class_uids = {instance.sop_class_uid for instance in instances}
        values["ModalitiesInStudy"] = sorted({MODALITIES[uid] for uid in MODALITIES if uid in sop_class_uids})
        values["NumberOfStudyRelatedSeries"] = [len({instance.series_uid for instance in instances})]
        values["NumberOfStudyRelatedInstances"] = [len(instances)]
    elif depth == 2:
        values["NumberOfSeriesRelatedInstances"] = [len(instances)]
    else:
        values["AvailableTransferSyntaxUID"] = [instances[0].transfer_syntax_uid]
    return {
        format_tag(keyword): {"vr": dictionary_VR(keyword), "Value": value}
        for keyword, value in values.items()
    }
