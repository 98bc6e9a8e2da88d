"""The bundled specs, installed as `convcalc.specs`."""
