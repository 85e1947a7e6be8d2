"""Following what other code does to the parameters, so that copied elements keep their state.

`tracing` records each operator that only moves values, as a graph over storages. Nothing is
computed until the block ends. `replaying` then runs the part of the graph that leads to a changed
parameter again, on state in the place of values.
"""
