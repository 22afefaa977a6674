#pragma once

#include "serve/answers.h"

// What the server answers, apart from HTTP. Each checks the request, takes its place in the queue, and gives what will
// send the response.
namespace finetune {

// OpenAI's.
Reply complete(Service& service, const OrderedJson& body, bool chat);
OrderedJson describe_model(const ServedModel& model);
OrderedJson describe_refusal(const Refusal& refusal);

// Ludwig's. `fields` are a form's or a JSON object's.
Reply predict_row(Service& service, const ServedModel& model, const OrderedJson& fields);
Reply predict_table(Service& service, const ServedModel& model, const OrderedJson& fields);

}  // namespace finetune
