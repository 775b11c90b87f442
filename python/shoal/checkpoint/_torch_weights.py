"""Finds a model's state dict in a folder of torch.distributed.checkpoint, whose keys the saving program chose."""

from collections import Counter
from typing import NamedTuple

from shoal.checkpoint._engine import clean
from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._model import ModelTensor
from shoal.checkpoint._torch_reader import Node, Path, Reader, nodes

# The second is that of DDP's own state dict.
_KNOWN_PREFIXES = ("", "module.")


class _Place(NamedTuple):
    """A dict, and what comes before the model's names in its keys."""

    path: Path
    prefix: str

    def __str__(self) -> str:
        where = ".".join(map(str, self.path)) or "its top"
        return f"{where} (with the prefix {self.prefix})" if self.prefix else where


def find_weights(reader: Reader, items: list[ModelTensor]) -> tuple[Path, Node]:
    """Returns the dict's path, and its entries under the model's names."""
    place = _choose(reader.folder, _places_of(reader, items))
    if place.prefix not in _KNOWN_PREFIXES:
        raise CheckpointError(
            f"{reader.folder} does not fit the model: its tensors are under {place}. Load into a module that holds "
            "the model under that name"
        )
    node = dict(nodes(reader.tree))[place.path]
    return place.path, {clean(str(step)).removeprefix(place.prefix): each for step, each in node.items()}


def _places_of(reader: Reader, items: list[ModelTensor]) -> list[_Place]:
    """All that may be the model or a copy of it: those with over half as many of its tensors as the best."""
    shapes = {name: part.shape for item in items for part in item.slices for name in part.names}
    named: Counter[_Place] = Counter()
    fitting: Counter[_Place] = Counter()
    for path, node in nodes(reader.tree):
        for step, each in node.items():
            if (stored := reader.tensor_at(each)) is None:
                continue
            key = clean(str(step))
            # The longest name counts, since the model may have both 0.weight and inner.0.weight.
            starts = (0, *(index + 1 for index, character in enumerate(key) if character == "."))
            if (start := next((start for start in starts if key[start:] in shapes), None)) is not None:
                place = _Place(path, key[:start])
                named[place] += place.prefix in _KNOWN_PREFIXES
                fitting[place] += stored.size == shapes[key[start:]]
    # If no shape fits, the names still lead to a good message.
    counts = fitting if fitting.total() else named
    most = max(counts.values(), default=0)
    return [place for place, count in counts.items() if 2 * count > most]


def _choose(folder: str, places: list[_Place]) -> _Place:
    """Of several, as with a weight average, the top one or the one called model, if the others lie in or beside it."""
    if len(places) <= 1:
        return places[0] if places else _Place((), "")
    main = {
        path
        for path, _ in places
        if path[-1:] in ((), ("model",)) and all(other.path[: len(path[:-1])] == path[:-1] for other in places)
    }
    if len(main) != 1:
        raise CheckpointError(
            f"{folder} holds the model's tensors under both {places[0]} and {places[1]}, so Shoal cannot choose. Load "
            "it once with torch.distributed.checkpoint.load, and then save with shoal.save"
        )
    return min((place for place in places if place.path in main), key=lambda place: len(place.prefix))
