"""Run a coding agent on a fitserve model, with one module for each agent.

An agent is told everything by flags and variables, and nothing about its sandbox or permissions. Its `invoke` overrides
the settings that would send prompts elsewhere, and raises ClientError where it cannot.
"""
