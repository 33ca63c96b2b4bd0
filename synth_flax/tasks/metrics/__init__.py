"""Scores of predictions against targets, in percent. An undefined score is 0.

The libraries behind them take seconds to import, so each is imported where it is used.
"""
