"""Experts that are separate modules in a list. Stacked ones are a group like any other."""
