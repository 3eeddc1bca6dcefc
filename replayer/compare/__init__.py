"""Which accelerator or configuration gives the most for its price?"""
