"""The 1F1B and interleaved pipeline schedules, which run their own backward pass.

runner.py cuts the model into embedding, stages and head. stage_vjp.py gives the stages' forward and
backward functions. `jaxshard.stack.pipeline.ticks` calls them in the schedule's order.
"""
