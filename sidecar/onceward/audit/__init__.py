"""Signed receipts, and checking, exporting and erasing what is kept."""
