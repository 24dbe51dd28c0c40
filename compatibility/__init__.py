"""Runs our graphs on other runtimes, and prints which are right. `.ci/runtimes` installs them."""
