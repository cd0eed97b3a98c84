"""Connected components, which turn pairs of duplicates or of group members into clusters."""

import numpy as np
from numpy.typing import NDArray


def connected_components(num_nodes: int, firsts: NDArray[np.intp], seconds: NDArray[np.intp]) -> NDArray[np.intp]:
    """Label the connected components of an undirected graph.

    Args:
        num_nodes: The number of nodes.
        firsts: One end of each edge, as node indices of shape (edges,).
        seconds: The other end of each edge.

    Returns:
        The component of each node, of shape (num_nodes,).
    """
    # scipy is slow to import, and a run with cached duplicates and no groups never gets here.
    from scipy.sparse import coo_array, csgraph

    edges = coo_array((np.ones(len(firsts)), (firsts, seconds)), shape=(num_nodes, num_nodes))
    return csgraph.connected_components(edges, directed=False)[1]
