from ._batches import batches as batches
from ._branching import branching as branching
from ._corrupt import corrupt as corrupt
from ._noise import noise as noise
from ._studies import olfactory as olfactory
from ._studies import schistosome as schistosome
