"""The mitotic count as every output reports it: candidates, or the figures that a pathologist confirmed."""

from dataclasses import dataclass

from lymph_dicom.geometry.types import Points
from lymph_dicom.result import MITOTIC_COUNT_AREA_MM2, AnalysisResult, Quantity

MITOSIS_COLOR = (0, 158, 115)
CANDIDATE_COUNT = Quantity("mitosis_count", "Mitotic candidates, unconfirmed", "count")
CONFIRMED_COUNT = Quantity("mitosis_confirm", "Mitotic figures, confirmed", "count")
SEARCHED_AREA = Quantity("mitosis_area_mm2", "Area searched for mitotic figures", "mm2")


@dataclass(frozen=True, eq=False)
class MitoticCount:
    is_confirmed: bool
    positions_um: Points  # of the confirmed figures if `is_confirmed`, and otherwise of all candidates
    candidate_count: int
    area_mm2: float
    most_active_count: int | None  # None if less than MITOTIC_COUNT_AREA_MM2 was searched

    @property
    def label(self) -> str:
        return self.quantity.label

    @property
    def quantity(self) -> Quantity:
        return CONFIRMED_COUNT if self.is_confirmed else CANDIDATE_COUNT

    def list_measurements(self) -> dict[Quantity, float]:
        measurements = {self.quantity: len(self.positions_um), SEARCHED_AREA: self.area_mm2}
        if self.most_active_count is not None:
            label = f"{self.label}, in most active {MITOTIC_COUNT_AREA_MM2} mm2"
            measurements[Quantity(f"active_{self.quantity.key}", label, "count")] = self.most_active_count
        return measurements

    def format_sentence(self) -> str:
        count = f"{len(self.positions_um):,}"
        if self.is_confirmed:
            count += f" of {self.candidate_count:,} candidates"
        if self.most_active_count is None:
            ending = f", which is less than the standard {MITOTIC_COUNT_AREA_MM2} mm² and is not scaled up"
        else:
            ending = f"; {self.most_active_count:,} in the most active {MITOTIC_COUNT_AREA_MM2} mm²"
        return f"{self.label}: {count} in {SEARCHED_AREA.format_value(self.area_mm2)}{ending}."


def find_mitotic_count(result: AnalysisResult) -> MitoticCount | None:
    """Return the count to report for `result`, or None if mitoses were not searched for."""
    if not (mitoses := result.mitoses):
        return None
    indices = result.run.verification.confirmed_mitosis_indices if result.run.verification else None
    return MitoticCount(
        is_confirmed=indices is not None,
        positions_um=mitoses.positions_um if indices is None else mitoses.positions_um[list(indices)],
        candidate_count=mitoses.count,
        area_mm2=mitoses.area_mm2,
        most_active_count=mitoses.count_most_active(indices),
    )
