"""The tabs beside the plot."""

from .clusters import Clusters
from .display import Colour, Selection
from .embedding import Sam, Scone
from .lineages import Lineages
from .save import Save

PANELS = (Colour, Selection, Sam, Clusters, Lineages, Scone, Save)
