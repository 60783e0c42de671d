"""What happens to a step's logits before a token is chosen, and when a row stops.

These are functions of scores and of the tokens so far. They know no model, cache or loop.
"""
