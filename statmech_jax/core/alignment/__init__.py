"""From labelled arguments to arrays that broadcast by position. This imports xarray and pandas."""
