"""Finding how a network is fed and read, from boxes and scores that it gave.

Its output depends on how it is fed, and only a right decoding shows whether it was fed rightly.
So the search starts from a few very different feedings, and improves the two by turns.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from yolo_deploy.identify import variations
from yolo_deploy.identify.evidence import EXACT, Evidence
from yolo_deploy.identify.geometry import Target, propose
from yolo_deploy.identify.normalisation import fit_normalisation, plainest
from yolo_deploy.identify.variations import (
    FEEDING_KEYS,
    Change,
    changed,
    only,
    values_of,
    variants,
)
from yolo_deploy.spec.spec import Dialect, Spec

PROPOSALS = 16
SHORTLIST = 0.5  # how far a proposal's own cost may be from the best one's
CLOSE = 0.01  # an error that no wrong layout comes down to
# In the evidence's cost, which is a log:
GAIN = 0.3  # the least that is worth another round
NEAR = 1.5  # within this, a spec may yet be the better one on more photos
THOROUGH_STARTS = 6
LAYOUT_KEYS = ("boxes", "layout", "box_order", "channels_first")


class BoxSearch:
    """Steers by a sample of the evidence, and settles on all of it."""

    def __init__(
        self, evidence: Evidence, shapes: Sequence[Spec], on_step: Callable[[str], None]
    ) -> None:
        self.evidence, self.sample = evidence, evidence.sample()
        self.shapes, self.on_step = shapes, on_step
        self._decodings: dict[tuple[Dialect, bool], list[Spec]] = {}

    def improvements(self, known: Dialect | None) -> Iterator[Spec]:
        """Better and better specs, for as long as the caller wants more and there are starts."""
        record = float("inf")
        for start in self._starts(known):
            if self.sample.cost(start) < record - GAIN:
                record = self.sample.cost(start)
                yield self._refine(start)

    def settle(self, spec: Spec) -> Spec:
        """Decide on all the photos what the sample left close, and round the normalisation."""
        self.on_step("Trying all the photos")
        return plainest(self.sample, self._descend(spec, self.evidence))

    def near(self, spec: Spec, changes: Sequence[Change]) -> list[Spec]:
        """The variants that the sample does not rule out."""
        most = self.sample.cost(spec) + NEAR
        return [each for each in variants(spec, changes) if self.sample.cost(each) < most]

    def other_layouts(self, spec: Spec) -> list[Spec]:
        """The spec in each other shape and layout that the sample does not rule out."""
        others = [
            each
            for other in self._read(spec)
            for each in variants(
                structs.replace(other, dialect=spec.dialect),
                [values_of(other.dialect, LAYOUT_KEYS)],
            )
        ]
        most = self.sample.cost(spec) + NEAR
        return [each for each in others if each != spec and self.sample.cost(each) < most]

    def _starts(self, known: Dialect | None) -> Iterator[Spec]:
        """Coarse feedings with their best decodings: in common layouts first, and then in any."""
        plain = self.shapes[0]
        rounds = variations.coarse_feedings(plain.dialect)
        if known and known.input_channels == plain.dialect.input_channels:
            rounds[0].insert(0, values_of(known, FEEDING_KEYS))

        def with_best_feeding(spec: Spec) -> Spec:
            if self.sample.is_exact(spec):
                return spec
            for changes in (
                variations.FRAMINGS,
                variations.channel_changes(spec.dialect),
                variations.scales(spec.dialect),
            ):
                spec = self.sample.best([spec, *variants(spec, changes)])
            return self.sample.best([spec, *self._read(spec)])

        tried = []
        for number, changes in enumerate(rounds, 1):
            self.on_step(f"Finding the layout and the encodings, round {number}")
            found = []
            for fed in variants(plain, changes):
                found.append(self._read(fed)[0])
                if self.sample.error(found[-1]) < CLOSE:
                    break
            tried += found
            yield with_best_feeding(self.sample.best(found))
        for fed in sorted(tried, key=self.sample.cost)[:THOROUGH_STARTS]:
            self.on_step("Trying every layout with every encoding")
            yield with_best_feeding(self.sample.best([fed, *self._read(fed, thorough=True)]))

    def _read(self, fed: Spec, *, thorough: bool = False) -> list[Spec]:
        """The best ways to read the network when it is fed as this spec does, best first."""
        feeding = only(fed.dialect, FEEDING_KEYS)
        if (feeding, thorough) not in self._decodings:
            photos = self.sample.photos
            outputs = self.sample.outputs.of([photo.path for photo in photos], feeding)
            targets = [
                Target(output, photo.size, box)
                for photo, output in zip(photos, outputs, strict=True)
                for box in photo.found.boxes
            ]
            proposals = []
            for shape in self.shapes:
                spec = changed(shape, values_of(feeding, FEEDING_KEYS))
                proposals += propose(spec, targets, EXACT, thorough=thorough)
            proposals.sort(key=lambda proposal: proposal.cost)
            specs = [
                self.sample.best(variants(spec, variations.SCORES))
                for place, (cost, spec) in enumerate(proposals)
                if cost <= proposals[0].cost + (SHORTLIST if place < PROPOSALS else 0)
            ]
            self._decodings[feeding, thorough] = sorted(specs, key=self.sample.cost)
        return self._decodings[feeding, thorough]

    def _refine(self, spec: Spec) -> Spec:
        """Improve the feeding and the decoding by turns, until neither gains."""
        while True:
            before = self.sample.cost(spec)
            self.on_step("Finding the preprocessing")
            spec = self._descend(spec, self.sample)
            if not self.sample.is_exact(spec):
                self.on_step("Fitting the mean and the std")
                spec = fit_normalisation(self.sample, spec)
                spec = self.sample.best([spec, *self._read(spec)])
            if self.sample.is_exact(spec) or self.sample.cost(spec) > before - GAIN:
                return spec

    def _descend(self, spec: Spec, evidence: Evidence) -> Spec:
        """Take the best single change to the decoding or the feeding, while there is one."""
        while True:
            start = spec
            spec = evidence.best([spec, *variants(spec, variations.decoding_changes(spec.dialect))])
            spec = evidence.best(
                [spec, *self.near(spec, variations.feeding_changes(spec.dialect, nearby=True))]
            )
            if spec == start:
                return spec
