"""`js.plan`: choosing a mesh by compiling the train step for GPUs that are not attached.

`outline` reduces the model to a few sizes, with which `search` ranks all meshes roughly. For the
best few, `measure` compiles the `step`, and `program`, `collectives` and `roofline` read its HLO.
"""
