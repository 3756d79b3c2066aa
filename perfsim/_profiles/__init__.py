"""Fitted constants, what they cover, and a result's basis."""
