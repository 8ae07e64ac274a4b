"""Prompts: their schema, their files, stratified subsets, rewrites, and matching them by text."""
