"""Second-order methods, whose Newton systems are block tridiagonal along the model's timeline.

`derivatives` and `coupling` measure how the model's functions change with the density. `equations`
states the linear system, which `dense`, `sparse` or `matrix_free` solves. `interior_point`,
`active_set` and `central_path` are the methods.
"""
