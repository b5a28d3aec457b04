package device

// ListFrom is List with a provider of the test's.
var ListFrom = listFrom
