// Reads a JSON list of [answer, reference] pairs, and prints their BLEU as a corpus and then one by one.
#include <iostream>

#include "base/json.h"
#include "eval/bleu.h"

int main() try {
  using shardtune::Json;
  using shardtune::eval::Bleu;
  Bleu corpus;
  Json scores = Json::array({0});
  for (const Json& pair : Json::parse(std::cin)) {
    const std::string answer = pair.at(0);
    const std::string reference = pair.at(1);
    corpus.add(answer, reference);
    scores.push_back(Bleu::of_sentence(answer, reference));
  }
  scores[0] = corpus.corpus_score();
  std::cout << scores << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
