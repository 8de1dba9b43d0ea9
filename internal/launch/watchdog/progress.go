package watchdog

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

const (
	// remembered is how many of the latest values are known again. A counter that
	// goes through more than these before it starts over always shows progress.
	remembered = 8
	// A label is looked for within so many bytes of the match, and so many words are kept in each of two generations.
	labelReach, maxWords = 200, 4096
	// A number is fresh if it has not been at its place for so many lines. A round of heartbeats has fewer.
	freshAfter = 256
	// A longer number after the word epoch is a time.
	maxEpochDigits = 6
)

// values tells a counter that moves from ranks that each repeat the value at which they are frozen.
type values struct {
	// recent has the latest distinct values, the last one first.
	recent []string
	// epoch is the sum of the last line's, and rises how many lines in a row have added one to it.
	epoch, rises int
	lines        int
	// words has the line in which each word was last seen. Timestamps would fill it, so it is
	// replaced from time to time, and older holds the generation before.
	words, older map[word]sighting
	// fractions has the last number with a decimal point at each place.
	fractions map[int]float64
}

// word is one at its place in a line, which is counted from the line's start or from the match.
type word struct {
	place int
	text  string
}

type sighting struct {
	line  int
	value string
}

// moved reports whether a line shows progress. It has this value, between these two texts. Its epoch is a part of it.
//
// A new value does. One that was seen lately does not if a word of the line came with just that value the
// last time, as a frozen rank's label does, whatever it looks like. Otherwise a counter has started over,
// unless it only alternates between two values with nothing to show that one speaker has said both.
// A fresh measurement, such as a loss, overrules those doubts, since stopping a healthy run is the worse mistake.
func (v *values) moved(value string, before, after []byte) bool {
	before, after = before[:min(len(before), labelReach)], after[:min(len(after), labelReach)]
	epochs := slices.Concat(epochsIn(before), epochsIn(after))
	if len(epochs) > 0 {
		value += fmt.Sprint(epochs)
	}
	climbs := v.noteEpochs(epochs)
	age := slices.Index(v.recent, value)
	words := slices.Concat(wordsOf(before, 0), wordsOf(after, labelReach))
	measured := v.noteFractions(words)
	stands, changed := v.noteWords(value, slices.Concat(words, pairsOf(words)))
	if age >= 0 {
		v.recent = slices.Delete(v.recent, age, age+1)
	}
	v.recent = slices.Insert(v.recent[:min(len(v.recent), remembered-1)], 0, value)
	return age < 0 || climbs || age > 0 && (measured || !stands && (changed || age > 1))
}

// noteEpochs reports whether three lines in a row have counted up, which frozen ranks are unlikely to.
func (v *values) noteEpochs(epochs []int) bool {
	sum := 0
	for _, epoch := range epochs {
		sum += epoch
	}
	v.rises++
	if sum != v.epoch+1 {
		v.rises = 0
	}
	v.epoch = sum
	return v.rises >= 2
}

// noteFractions reports whether a line has a fresh number that is below the last at its place. A clock only rises.
func (v *values) noteFractions(words []word) (measured bool) {
	if v.fractions == nil {
		v.fractions = map[int]float64{}
	}
	for _, w := range words {
		text := strings.Trim(valueIn(w.text), `};:"'`)
		text = strings.TrimRight(text, ".")
		number, err := strconv.ParseFloat(text, 64)
		if err != nil || !strings.Contains(text, ".") {
			continue
		}
		last, known := v.lastSeen(w)
		before, hadOne := v.fractions[w.place]
		measured = measured || hadOne && number < before && (!known || v.lines-last.line > freshAfter)
		v.fractions[w.place] = number
	}
	return measured
}

func (v *values) lastSeen(w word) (sighting, bool) {
	if last, known := v.words[w]; known {
		return last, true
	}
	last, known := v.older[w]
	return last, known
}

// noteWords reports whether a word that the line before lacked last came with this value, or with another.
func (v *values) noteWords(value string, words []word) (stands, changed bool) {
	if v.words == nil || len(v.words) > maxWords {
		v.older = v.words
		v.words = map[word]sighting{}
	}
	v.lines++
	for _, w := range words {
		if last, known := v.lastSeen(w); known && last.line < v.lines-1 {
			stands = stands || last.value == value
			changed = changed || last.value != value
		}
		v.words[w] = sighting{v.lines, value}
	}
	return stands, changed
}

// wordsOf leaves out what a progress bar derives from its counter: a share, a fraction, the time left.
func wordsOf(text []byte, first int) (words []word) {
	separates := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("|,[]()", r) }
	names := func(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) }
	for i, field := range bytes.FieldsFunc(text, separates) {
		if bytes.ContainsFunc(field, names) && !strings.ContainsAny(valueIn(string(field)), "%/<") {
			words = append(words, word{first + i, string(field)})
		}
	}
	return words
}

// valueIn returns a word without the name that it may begin with. A colon after a digit is that of a time.
func valueIn(text string) string {
	for i := len(text) - 1; i > 0; i-- {
		if text[i] == '=' || text[i] == ':' && !unicode.IsDigit(rune(text[i-1])) {
			return text[i+1:]
		}
	}
	return text
}

// pairsOf joins neighbours, for a label such as "host0 gpu1", of which neither half is one rank's alone.
func pairsOf(words []word) (pairs []word) {
	for i := 1; i < len(words); i++ {
		pairs = append(pairs, word{words[i].place, words[i-1].text + " " + words[i].text})
	}
	return pairs
}

// epochsIn returns the whole numbers that follow the word epoch.
func epochsIn(text []byte) (numbers []int) {
	for _, rest := range bytes.Split(bytes.ToLower(text), []byte("epoch"))[1:] {
		rest = bytes.TrimLeft(rest, " :=[#'\"")
		digits := rest[:len(rest)-len(bytes.TrimLeft(rest, "0123456789"))]
		if number, err := strconv.Atoi(string(digits)); err == nil && len(digits) <= maxEpochDigits {
			numbers = append(numbers, number)
		}
	}
	return numbers
}
