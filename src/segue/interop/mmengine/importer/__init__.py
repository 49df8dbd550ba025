"""Translates an OpenMMLab config into a Segue config.

`reading.read` loads the file as plain data, `translation.translate` turns that into a `Draft`, and `writing.to_yaml`
gives the draft's text. The modules `data`, `optimizer`, `schedules` and `hooks` each translate a topic.
"""
