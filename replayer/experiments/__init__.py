"""The loops that play plans and judge them."""
