"""`optimgr bench`: the same training through the manager and stock torch, timed and compared."""
