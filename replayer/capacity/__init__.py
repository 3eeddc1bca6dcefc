"""How much of this traffic can the server take? Start at search.py."""
