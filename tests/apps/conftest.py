from tests.apps.solver_support import anywhere

__all__ = ["anywhere"]
