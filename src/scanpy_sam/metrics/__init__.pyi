from .._methods.metrics.api.clustering import ari_by_label as ari_by_label
from .._methods.metrics.api.graph import adjacency_error as adjacency_error
from .._methods.metrics.api.graph import modularity as modularity
from .._methods.metrics.api.graph import nacc as nacc
from .._methods.metrics.api.graph import spatial_dispersion as spatial_dispersion
from .._methods.metrics.api.sensitivity import sensitivity as sensitivity
from .._methods.metrics.api.stability import stability as stability
