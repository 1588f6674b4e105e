"""Poisoning attacks for simulations. Nothing outside the lab imports them."""
