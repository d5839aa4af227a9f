"""Writes docs/reference/ from docstrings, signatures and parsers: python -m scripts.reference"""
