from .._methods.gam.tables import gene_trends as gene_trends
from .._methods.gam.tables import lineage_genes as lineage_genes
from .._methods.markers.tables import markers as markers
from .._methods.rsec.tables import coclustering as coclustering
from .._methods.sam.tables import gene_weights as gene_weights
from .._methods.sam.tables import smoothed as smoothed
from .._methods.slingshot.tables import lineages as lineages
