#pragma once

#include "serve/answers.h"

// What the server answers, apart from HTTP. Each checks the request, takes its place in the queue, and gives a response
// that is made while it is sent.
namespace finetune {

constexpr size_t kMostColumns = 1000;  // or fields of a form
constexpr const char* kEventStream = "text/event-stream";

// OpenAI's.
HttpResponse complete(Service& service, const OrderedJson& body, bool chat);
std::string server_sent_event(std::string_view data);
OrderedJson describe_model(const ServedModel& model);
OrderedJson describe_refusal(const Refusal& refusal);

// Ludwig's. `fields` are a form's or a JSON object's.
HttpResponse predict_row(Service& service, const ServedModel& model, const OrderedJson& fields);
HttpResponse predict_table(Service& service, const ServedModel& model, const OrderedJson& fields);

}  // namespace finetune
