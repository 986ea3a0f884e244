#!/usr/bin/env bash
# Writes train.csv and test.csv of questions with their SQL. No question is in both.
# usage: make_data.sh FOLDER TRAIN_ROWS TEST_ROWS
set -euo pipefail

# Table, its name in questions, a number column, its name, a text column, and that column's values.
TABLES=(
  "staff|employees|salary_usd|salary|city|Paris Lagos Lima Oslo Delhi Perth"
  "items|products|unit_price|price|colour|red green blue black white grey"
  "books|books|page_count|length|genre|crime poetry history travel fantasy science"
  "cars|vehicles|odometer|mileage|fuel|petrol diesel electric hybrid hydrogen ethanol"
)

# Our own generator, since $RANDOM differs between versions of bash. Leaves a number under $1 in $drawn.
state=1
draw() {
  state=$(((state * 1103515245 + 12345) % 2147483648))
  drawn=$((state / 65536 % $1))
}

# Leaves a row in $question and $sql.
make_row() {
  local table things column measure label words values value number
  draw ${#TABLES[@]}
  IFS='|' read -r table things column measure label words <<<"${TABLES[drawn]}"
  read -ra values <<<"$words"
  draw ${#values[@]}
  value=${values[drawn]}
  draw 40
  number=$((drawn * 5 + 5))
  draw 6
  case $drawn in
    0)
      question="How many $things have a $measure above $number?"
      sql="SELECT COUNT(*) FROM $table WHERE $column > $number;"
      ;;
    1)
      question="List the $things with a $measure below $number."
      sql="SELECT name FROM $table WHERE $column < $number;"
      ;;
    2)
      question="What is the average $measure of the $things whose $label is $value?"
      sql="SELECT AVG($column) FROM $table WHERE $label = '$value';"
      ;;
    3)
      question="Show the $number $things with the highest $measure."
      sql="SELECT name FROM $table ORDER BY $column DESC LIMIT $number;"
      ;;
    4)
      question="Which $things have the $label $value and a $measure of at least $number?"
      sql="SELECT name FROM $table WHERE $label = '$value' AND $column >= $number;"
      ;;
    5)
      question="Count the $things whose $label is not $value."
      sql="SELECT COUNT(*) FROM $table WHERE $label <> '$value';"
      ;;
  esac
}

declare -A asked
write_rows() {
  local written=0
  echo "question,answer"
  while ((written < $1)); do
    make_row
    [[ -z ${asked[$question]:-} ]] || continue
    asked[$question]=yes
    echo "SQL: $question,$sql"
    written=$((written + 1))
  done
}

mkdir -p "$1"
write_rows "$3" >"$1/test.csv"
write_rows "$2" >"$1/train.csv"
