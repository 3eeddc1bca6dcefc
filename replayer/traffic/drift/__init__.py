"""Has traffic shifted for good, or is it noise?"""
