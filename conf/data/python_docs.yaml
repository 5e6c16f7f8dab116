# Python's own help topics: real English that every machine has. Set `path` to use your own data.
path: builtin:python-docs  # a file, folder, glob, URL or hub name
validation: null           # held-out files; without them, a fraction of `path` is held out
validation_fraction: 0.1
seed: 0                    # with each row's input, decides which rows are held out

task: null                 # by default, the one that reads the columns below

# Columns of a table, by name, or by number from 0 if it has no header.
text: null                 # or [A, B] for a pair
label: null
labels: null               # a list of labels, or a column of 0 and 1 for each
target: null               # a number to predict
words: null
tags: null
prompt: null
response: null
messages: null
choices: null              # a list of answers, or a column for each
chosen: null               # with `rejected`, a preference pair
rejected: null
fields: null               # other columns to keep
columns: {}                # types to give them, if not the ones they appear to have
classes: null              # the labels, in order, if not the ones that appear

# Hub data sets.
config: null
splits: {train: null, validation: null}
revision: main
limit: null

# Found from the file, unless set.
format: null
encoding: null             # UTF-8
delimiter: null
header: null
quotes: null
decimal: "."
