"""Tilewright compiles plain loops to native code that runs at library speed."""
