// Package e2e tests the quench binary on real processes. Every test runs in a
// sandbox of its own, so a wrong kill can hit nothing but that test.
package e2e
