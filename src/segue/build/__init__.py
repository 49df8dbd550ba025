"""Turns one stage's checked settings into objects. No layer below this one reads a config.

`assembly.Assembly` builds each kind of object, and is shared by training, plug-ins and every tool.
`training.assemble` uses it to put a whole stage together. The other modules each build one kind.
"""
