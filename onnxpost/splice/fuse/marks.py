"""Tensors of a fused model that verification finds by name, to set or to watch them.

Stored models hold these names, so they must not change.
"""

SCOPE = "fuse"
ANCHORS = "anchors_of_level{}"  # [n]: the candidates of one image
ROWS = "rows_of_output{}"  # [n, width]: what the original's output holds for them
FEW = "few_cells"  # true where patches are cheaper than the dense form
