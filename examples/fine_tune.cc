// Fine-tunes a model with LoRA on two ranks, and asks the result a question.
#include <shardtune/shardtune.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: fine_tune MODEL DATA OUTPUT QUESTION\n";
    return 2;
  }
  try {
    const std::string model = argv[1];
    const std::string data = argv[2];
    const std::string output = argv[3];

    shardtune::Recipe recipe;
    recipe.settings = {"model=" + model, "data.train=" + data, "output=" + output, "data.validation=0.1",
                       "lora.rank=8"};
    shardtune::TrainOptions options;
    options.ranks = 2;

    std::cout << "adapter: " << shardtune::train(recipe, options).string() << '\n';
    std::cout << "loss: " << shardtune::evaluate(output).at("loss") << '\n';
    std::cout << "answer: " << shardtune::generate_text(output, argv[4]) << '\n';
  } catch (const shardtune::BadInput& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "failed: " << error.what() << '\n';
    return 1;
  }
}
