"""From labelled arguments to arrays that broadcast by position. All but `align` import xarray."""
