"""The search for a dialect, and what it asks of its evidence.

A network's output depends on the preprocessing, and only the right decoding shows whether the
preprocessing was right. So the search improves the two by turns:

1. From each of a few very different preprocessings, it finds the layout, the encodings and the
   scoring that come nearest to the evidence's boxes.
2. It refines the preprocessing one change at a time, and then finds the decoding again.
3. It lets the evidence settle the rules for the list, and accept or reject the spec.
4. It reports the other settings that the evidence cannot tell from the result.

The search never sees a network. The evidence gets the outputs from a function, `GetOutputs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec import structs

from yolo_deploy.identification import search_space
from yolo_deploy.identification.geometry import LABEL_MARGIN, ImageTarget, Proposal, propose
from yolo_deploy.identification.search_space import (
    LAYOUT_KEYS,
    PREPROCESSING_KEYS,
    changed,
    describe_change,
    only,
    values_of,
    variants,
)
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Dialect, Spec

# These two are differences in `Evidence.cost`, which is a logarithm.
LEAST_GAIN = 0.3  # a smaller gain is not worth another round
PLAUSIBLE = 1.5  # a spec this far behind on the sample may still win on all the images

THOROUGH_STARTS = 6

# The flat output for each image, when it is preprocessed as the dialect says.
GetOutputs = Callable[[Sequence[Path], Dialect], list[Floats]]
OnSearchStep = Callable[[str], None]


class Identification(NamedTuple):
    """The spec that fits the evidence best, and how far it can be trusted."""

    spec: Spec
    failure: str | None  # why the spec is not to be used
    summary: str  # a sentence on how well it fits
    figures: dict[str, Any]  # what the evidence measured, under its keys in `identify --json`
    untested: Sequence[str] = ()  # the rules for the list that the evidence leaves open
    indistinguishable: Sequence[str] = ()  # other settings that fit as well


class Fit(Enum):
    """How well a spec fits, in the steps that change what the search does next."""

    NONE = auto()  # nothing is found, so there is nothing to steer by
    ROUGH = auto()
    CLOSE = auto()  # no wrong layout comes this near
    EXACT = auto()  # only FP32 rounding is left


class Evidence(ABC):
    """Some images, and the boxes that the right dialect should find in them."""

    # Whether the boxes are the network's own, as detections are, or only near them, as labels are.
    # Only precise evidence can judge a small change to the decoding.
    precise: ClassVar[bool]

    @property
    def sample(self) -> "Evidence":
        """A part of the evidence that is enough to steer by, and quicker to use."""
        return self

    @abstractmethod
    def targets(self, dialect: Dialect) -> list[ImageTarget]:
        """The boxes to find, each with its image's output under this dialect's preprocessing."""

    @abstractmethod
    def with_scoring(self, spec: Spec) -> Spec:
        """The spec with the reading of the conf and the classes that suits its boxes best."""

    @abstractmethod
    def cost(self, spec: Spec) -> float:
        """How badly the spec fits, as a logarithm."""

    @abstractmethod
    def fit(self, spec: Spec) -> Fit:
        """How well the spec fits, on a scale that all kinds of evidence share."""

    @abstractmethod
    def is_better(self, spec: Spec, other: Spec) -> bool:
        """Whether the spec fits better than the other, by more than chance."""

    @abstractmethod
    def fits_as_well(self, other: Spec, spec: Spec) -> bool:
        """Whether the evidence gives no reason to prefer the spec to the other."""

    @abstractmethod
    def conclude(self, spec: Spec) -> Identification:
        """Settle what is left of the rules for the list, and accept or reject the spec."""

    # Only one kind of evidence can do each of the following.

    def with_order_and_rules(self, spec: Spec) -> Spec:
        """Labels: put the classes in order, and borrow the rules of a related dialect."""
        return spec

    def with_fitted_normalisation(self, spec: Spec) -> Spec:
        """Detections: fit a mean, a std and a pad value that are on no list."""
        return spec

    def with_round_normalisation(self, spec: Spec) -> Spec:
        """Detections: replace a fitted mean and std with common or round values that fit too."""
        return spec

    def is_reproduced_by(self, spec: Spec) -> bool:
        """Detections: whether the spec offers every box and score, to within noise."""
        return False


def search(
    evidence: Evidence,
    shape_groups: Sequence[Sequence[Spec]],
    first_guess: Dialect | None,
    on_step: OnSearchStep,
) -> Identification:
    """The first spec that the evidence accepts or, if there is none, the nearest failure.

    Each group of candidate shapes is searched only if those before it fail. The preprocessing of
    `first_guess` is tried before any other. `on_step` is told of each step, for a progress bar.
    """
    searches = (_Search(evidence, shapes, on_step) for shapes in shape_groups)
    failures = []
    for attempt in (attempt for each in searches for attempt in each.attempts(first_guess)):
        if not attempt.failure:
            return attempt
        failures.append(attempt)
        # No other start can beat an exact fit. And labels go with a trained network, which finds
        # its objects under any letterbox or channel order, so later starts would add nothing.
        if not evidence.precise or evidence.fit(attempt.spec) is Fit.EXACT:
            break
    return min(failures, key=lambda attempt: evidence.cost(attempt.spec))


def best_decoding(evidence: Evidence, shapes: Sequence[Spec], *, thorough: bool) -> Spec:
    """Step 1 alone, for shapes that already have the right preprocessing."""
    among_shapes = _Search(evidence, shapes, on_step=lambda step: None)
    found = among_shapes.decodings(shapes[0], thorough=thorough) or shapes
    return polished(evidence.sample, found[0])


def polished(evidence: Evidence, spec: Spec) -> Spec:
    """The spec after each single change to its encodings or its scoring that is a gain."""
    while True:
        others = variants(spec, search_space.decoding_changes(spec.dialect))
        if (better := _best(evidence, spec, others)) == spec:
            return spec
        spec = better


class _Search:
    """The search among one group of shapes. It steers by the sample, and concludes on all."""

    def __init__(self, evidence: Evidence, shapes: Sequence[Spec], on_step: OnSearchStep) -> None:
        self.evidence, self.sample = evidence, evidence.sample
        self.shapes, self.on_step = shapes, on_step
        self._proposals = cache(self._propose)
        self._with_scoring = cache(self.sample.with_scoring)

    def attempts(self, first_guess: Dialect | None) -> Iterator[Identification]:
        """Take each start that is clearly the best so far through the remaining steps."""
        least_cost = float("inf")
        for start in self._starts(first_guess):
            if self.sample.fit(start) is Fit.NONE:
                yield self.evidence.conclude(start)
                continue
            spec = self._refine_coarsely(start)
            if self.sample.cost(spec) >= least_cost - LEAST_GAIN:
                continue
            least_cost = self.sample.cost(spec)
            spec = self._refine(spec)
            attempt = self._conclude(spec)
            yield attempt if attempt.failure else self._with_indistinguishable(attempt)

    # 1. The layout, the encodings and the scoring

    def _starts(self, first_guess: Dialect | None) -> Iterator[Spec]:
        """The best decoding from each round of coarse preprocessings, and then thorough ones."""
        plain = self.shapes[0]
        rounds = search_space.coarse_preprocessings(plain.dialect)
        if first_guess and first_guess.input_channels == plain.dialect.input_channels:
            rounds[0].insert(0, values_of(first_guess, PREPROCESSING_KEYS))

        tried = []
        for number, preprocessings in enumerate(rounds, 1):
            self.on_step(f"Finding the layout and the encodings, round {number}")
            found = list(self._decode_each(variants(plain, preprocessings)))
            tried += found
            yield min(found, key=self.sample.cost)

        for spec in sorted(tried, key=self.sample.cost)[:THOROUGH_STARTS]:
            self.on_step("Trying every layout with every encoding")
            yield min([spec, *self.decodings(spec, thorough=True)], key=self.sample.cost)

    def _decode_each(self, specs: Iterable[Spec]) -> Iterator[Spec]:
        """The best decoding under each spec's preprocessing, until one comes close."""
        nearest = float("inf")
        for spec in specs:
            # Scoring by labels is slow, so it must be earned with boxes that are clearly nearer.
            distance = self._proposals(only(spec.dialect, PREPROCESSING_KEYS), False)[0].cost
            if not self.evidence.precise and distance > nearest - LABEL_MARGIN:
                continue
            nearest = distance
            best = self.decodings(spec)[0]
            yield best
            if self.sample.fit(best) in (Fit.CLOSE, Fit.EXACT):
                return

    def decodings(self, spec: Spec, *, thorough: bool = False) -> list[Spec]:
        """The best ways to decode the output under this spec's preprocessing, best first."""
        proposals = self._proposals(only(spec.dialect, PREPROCESSING_KEYS), thorough)
        scored = [self._with_scoring(proposal.spec) for proposal in proposals]
        return sorted(scored, key=self.sample.cost)

    def _propose(self, preprocessing: Dialect, thorough: bool) -> list[Proposal]:
        change = values_of(preprocessing, PREPROCESSING_KEYS)
        shapes = [changed(shape, change) for shape in self.shapes]
        targets = self.sample.targets(preprocessing)
        return propose(shapes, targets, precise=self.evidence.precise, thorough=thorough)

    def _decode_again(self, spec: Spec) -> Spec:
        """The best decoding under the spec's preprocessing, unless the spec's own is better."""
        fresh = self.sample.with_order_and_rules(self.decodings(spec)[0])
        return spec if self.sample.is_better(spec, fresh) else fresh

    # 2. The preprocessing

    def _refine_coarsely(self, spec: Spec) -> Spec:
        """Choose the letterbox, then the order of the channels, and then the scale."""
        spec = self.sample.with_order_and_rules(spec)
        if self.sample.fit(spec) is Fit.EXACT:
            return spec
        for changes in (
            search_space.LETTERBOXES,
            search_space.channel_changes(spec.dialect),
            search_space.scales(spec.dialect),
        ):
            spec = _best(self.sample, spec, variants(spec, changes))
        return self._decode_again(spec)

    def _refine(self, spec: Spec) -> Spec:
        """Improve the preprocessing and the decoding by turns, until neither gains."""
        while True:
            before = self.sample.cost(spec)
            self.on_step("Finding the preprocessing")
            spec = self._descend(self.sample, spec)
            if self.sample.fit(spec) is not Fit.EXACT:
                spec = self.sample.with_fitted_normalisation(spec)
                spec = self._decode_again(spec)
            if self.sample.fit(spec) is Fit.EXACT or self.sample.cost(spec) > before - LEAST_GAIN:
                return spec

    def _descend(self, evidence: Evidence, spec: Spec) -> Spec:
        """Take the best single change for as long as there is one that is clearly better."""
        while True:
            start = spec
            if evidence.precise:
                spec = polished(evidence, spec)
            # Precise evidence reaches the values that are further away by fitting them.
            changes = search_space.preprocessing_changes(spec.dialect, nearby=evidence.precise)
            spec = _best(evidence, spec, self._plausible(spec, variants(spec, changes)))
            if spec == start:
                return spec

    # 3. The rules for the list, and the verdict

    def _conclude(self, spec: Spec) -> Identification:
        """Let the evidence judge the spec, after a last polish if the spec gives every box."""
        if not self.sample.is_reproduced_by(spec):
            return self.evidence.conclude(spec)

        self.on_step("Trying all the photos")
        spec = self._descend(self.evidence, spec)
        spec = self.sample.with_round_normalisation(spec)

        self.on_step("Finding the rules of NMS")
        first = self.evidence.conclude(spec)
        if not first.failure:
            return first
        # Two layouts can share the boxes that were kept, and differ in the boxes beside them.
        others = map(self.evidence.conclude, self._other_layouts(spec))
        return next((other for other in others if not other.failure), first)

    # 4. What cannot be told apart

    def _with_indistinguishable(self, found: Identification) -> Identification:
        """Add each single change to the preprocessing or the decoding that fits as well."""
        self.on_step("Looking for other settings that fit")
        spec = found.spec
        layouts, changes = [], search_space.preprocessing_changes(spec.dialect)
        if self.evidence.precise:
            layouts = self._other_layouts(spec)
            changes += search_space.decoding_changes(spec.dialect)
        others = dict.fromkeys([*layouts, *self._plausible(spec, variants(spec, changes))])
        fitting = [other for other in others if self.evidence.fits_as_well(other, spec)]
        described = [describe_change(spec, other) for other in fitting]
        return found._replace(indistinguishable=[*described, *found.indistinguishable])

    def _other_layouts(self, spec: Spec) -> list[Spec]:
        """The spec in each other shape and layout that the sample does not rule out."""
        others: list[Spec] = []
        for decoding in self.decodings(spec):
            reshaped = structs.replace(decoding, dialect=spec.dialect)
            others += variants(reshaped, [values_of(decoding.dialect, LAYOUT_KEYS)])
        return self._plausible(spec, others)

    def _plausible(self, spec: Spec, others: Iterable[Spec]) -> list[Spec]:
        """The others that differ from the spec, and that the sample does not rule out."""
        most = self.sample.cost(spec) + PLAUSIBLE
        return [other for other in others if other != spec and self.sample.cost(other) < most]


def _best(evidence: Evidence, spec: Spec, others: Iterable[Spec]) -> Spec:
    """The least costly of the others that is clearly better than the spec, or else the spec."""
    by_cost = sorted(others, key=evidence.cost)
    return next((other for other in by_cost if evidence.is_better(other, spec)), spec)
