package reserve

// List returns no names, since no run can be started here.
func List() ([]string, error) { return nil, nil }
