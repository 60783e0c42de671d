"""Writing the folder of a model or an adapter without losing what was there."""
