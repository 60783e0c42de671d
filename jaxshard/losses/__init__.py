"""Cross-entropy and token statistics that never hold all the logits."""
