"""GLUE and SuperGLUE in T5's text forms (Raffel et al., 2020, appendix D)."""
