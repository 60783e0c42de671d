"""Refusing config fields that a family cannot follow."""

from jaxshard.annotations import Config


def refuse_is_causal(config: Config, *values: bool | None) -> None:
    """For a model with an encoder, where transformers' answer depends on its attention back end."""
    if hasattr(config, "is_causal") and config.is_causal in values:
        raise ValueError(
            f"{type(config).__name__} has is_causal={config.is_causal}, but in this model each "
            "stack's direction is fixed. Remove is_causal from config.json."
        )
