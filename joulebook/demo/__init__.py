"""A small invented cluster for the demo. Every figure of it is simulated, from a seed.

python -m joulebook.demo FOLDER
joulebook serve --config FOLDER/config.toml
"""
