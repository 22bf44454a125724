"""Towers, their fusion and the head, written for one device and for plain tensors."""
